from tests.questions.watch.conftest import nothing_compiled, own_errors  # noqa: F401
