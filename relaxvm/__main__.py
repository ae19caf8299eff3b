from relaxvm.cli import main

main()
