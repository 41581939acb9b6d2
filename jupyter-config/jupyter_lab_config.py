"""Settings for the JupyterLab that `make demo` opens and that the browser tests drive."""

c = get_config()  # noqa: F821

# A kernel runs any code it is sent: only this machine may connect, and only with the token.
# The token is left to the server, which makes a new one at each start and prints it in its URL.
c.ServerApp.ip = "127.0.0.1"
c.ServerApp.allow_unauthenticated_access = False

# The demo needs no network and no language servers.
c.LabApp.news_url = None
c.LabApp.check_for_updates_class = "jupyterlab.NeverCheckForUpdate"
c.LabApp.extension_manager = "readonly"
c.LanguageServerManager.autodetect = False
