from tests.questions.watch.conftest import own_errors  # noqa: F401
