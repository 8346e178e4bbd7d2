"""The command line, and all that only it needs.

main, commands/            the `snakefuse` command, and its subcommands
common, placement, speed   what those share: errors and files, the device and back end, timing beside eager torch
codecs/                    other packages' checkpoints, and audio files
sessions                   ONNX models
demo/                      the demo's voices
bench/                     the headline benchmark, and the check of a WebGPU adapter
"""
