from kofferdam.cli import main

main()
