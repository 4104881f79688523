"""The `qlora` program."""

from pytest_qlora.cli import main


def run() -> None:
    main(alone=True)


if __name__ == "__main__":
    run()
