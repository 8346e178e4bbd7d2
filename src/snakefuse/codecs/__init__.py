"""What `snakefuse check` and `decode` work on: published codecs, and audio files. None of it is public.

load         tells a model's kind from its config, and builds it
source       its files, in a folder or on the hub
codec        what every kind offers: an encoder, a quantiser, and a decoder in plain torch
packaged     DAC, EnCodec, SNAC and Oobleck, built by their makers' packages
bigvgan      BigVGAN in plain torch, and `mel`, its spectrogram
resynthesis  takes audio of any length through one of them
audio        audio as a run of blocks, and resampling; `reading` and `writing` are for its files
damage       finds the faults in a file that libsndfile passes over
mp3          keeps libsndfile from cutting an MP3 short

Optional packages are imported where they are used, so the other commands run without them.
"""
