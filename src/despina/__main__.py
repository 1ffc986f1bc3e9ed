from despina.cli import main

main()
