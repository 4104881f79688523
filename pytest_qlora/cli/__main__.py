"""The entry point of `qlora` and of `python -m pytest_qlora.cli`."""

from pytest_qlora.cli import main


def run() -> None:
    main(owns_process=True)


if __name__ == "__main__":
    run()
