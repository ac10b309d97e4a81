from trainsan.cli import main

main()
