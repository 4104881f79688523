from pytest_qlora.cli import main

main()
