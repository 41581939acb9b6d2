"""Settings for the JupyterLab that `make demo` opens and that the browser tests drive."""

import secrets

c = get_config()  # noqa: F821

# A kernel runs any code it is sent: only this machine may connect, and only with the token.
c.ServerApp.ip = "127.0.0.1"
c.IdentityProvider.token = secrets.token_hex(24)

# The demo needs no network.
c.LabApp.news_url = None
c.LabApp.check_for_updates_class = "jupyterlab.NeverCheckForUpdate"
c.LabApp.extension_manager = "readonly"
c.ServerApp.jpserver_extensions = {"jupyter_lsp": False}
