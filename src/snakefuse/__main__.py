from snakefuse.cli.main import main

main()
