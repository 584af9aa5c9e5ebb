"""`python -m trainers.train`: one rank of a run, as the worker starts it."""

import gc
import warnings

from trainers.session.session import Session


def main() -> None:
    warnings.simplefilter("ignore", FutureWarning)  # From one pinned library to another: a user cannot act on it.
    with Session.from_env() as session:
        # Imported inside the session, so that a broken installation becomes the run's outcome. The libraries make
        # millions of objects that never die, and collecting among them would add half to the time that this takes.
        gc.disable()
        from trainers.train.loop import train

        gc.freeze()
        gc.enable()
        train(session)


if __name__ == "__main__":
    main()
