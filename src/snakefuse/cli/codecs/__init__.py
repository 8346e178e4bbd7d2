"""What `snakefuse check` and `decode` work on: published codecs, and audio files. None of it is public.

load         tells a model's kind from its config, and builds it
codec        what every kind offers: an encoder, a quantiser, and a decoder in plain torch
packaged     DAC, EnCodec, SNAC and Oobleck, built by their makers' packages
loaders      calls those packages' loaders with remote code off; `descript` reads DAC's original checkpoints
bigvgan      BigVGAN in plain torch, and `mel`, its spectrogram
resynthesis  takes audio of any length through one of them
audio        audio as a run of blocks
reading      an audio file through PyAV, as are `writing` and `resampling`

Optional packages are imported where they are used, and only `decode` imports the three modules that need PyAV. So the
other commands run without them.
"""
