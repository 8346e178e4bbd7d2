"""What `snakefuse check` and `decode` work on: published codecs, and audio files. None of it is public.

load       tells a model's kind from its config, and builds it
source     its files, in a folder or on the hub
codec      what every kind offers: an encoder, a decoder in plain torch, and resynthesis
packaged   DAC, EnCodec, SNAC and Oobleck, built by their makers' packages
bigvgan    BigVGAN in plain torch, and `mel`, its spectrogram
audio      reads, resamples and writes audio files
damage     finds the faults in a file that libsndfile passes over
mp3        keeps libsndfile from cutting an MP3 short

Optional packages are imported where they are used, so the other commands run without them.
"""
