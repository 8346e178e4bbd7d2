from snakefuse.cli import main

main()
