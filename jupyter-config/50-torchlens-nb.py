# Loads torchlens_nb into every IPython session that has TORCHLENS_NB_AUTOLOAD=1.
#
# Installing the package puts this file in the environment's etc/ipython/startup/. It runs in the
# user's namespace, so it binds no names, not even __doc__.

if __import__("os").environ.get("TORCHLENS_NB_AUTOLOAD") == "1":
    get_ipython().extension_manager.load_extension("torchlens_nb")  # noqa: F821
