from qat.cli.main import main

main()
