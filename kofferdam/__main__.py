from kofferdam.cli.main import main

main()
