from fedmlx.cli import main

main()
