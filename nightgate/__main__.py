from nightgate.cli.main import main

main()
