"""The entry point `python -m trainers.train`, which the worker starts once for each rank of a run."""

import gc
import warnings

from trainers.session.session import Session


def main() -> None:
    # These warnings pass between pinned libraries, so a user cannot act on them.
    warnings.simplefilter("ignore", FutureWarning)
    with Session.from_env() as session:
        # The loop is imported inside the session, so that a broken installation becomes the run's outcome. The
        # libraries create millions of objects that are never freed, and garbage collection would make the import half
        # as slow again.
        gc.disable()
        from trainers.train.loop import train

        gc.freeze()
        gc.enable()
        train(session)


if __name__ == "__main__":
    main()
