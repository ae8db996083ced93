"""What runs inside the processes that ``servers.serve`` starts.

It is gunicorn's config module, and the main module for the other servers.
"""

import os
import sys

control_socket_disable = True


def post_worker_init(worker):
    _announce()


def _announce():
    os.write(int(os.environ["SERVER_READY_FD"]), b"%d\n" % os.getpid())


def _waitress(app, fd):
    import socket

    from waitress import create_server

    return create_server(app, sockets=[socket.socket(fileno=fd)], threads=16).run


def _development(app, fd):
    from werkzeug.serving import make_server

    return make_server("127.0.0.1", 0, app, threaded=True, fd=fd).serve_forever


def _granian(factory, fd):
    """It can't inherit a socket, so it binds the same port again."""
    import socket

    from flask.cli import ScriptInfo
    from granian import Granian

    def load(*target):
        app = ScriptInfo(factory, set_debug_flag=False).load_app()
        _announce()
        return app

    with socket.socket(fileno=fd) as inherited:
        host, port = inherited.getsockname()

    server = Granian("app", host, port, interface="wsgi", blocking_threads=32)
    server.serve(target_loader=load)


def _main(kind, factory, fd):
    from flask.cli import ScriptInfo

    if kind == "granian":
        return _granian(factory, int(fd))

    app = ScriptInfo(factory, set_debug_flag=False).load_app()
    run = {"waitress": _waitress, "development": _development}[kind](app, int(fd))
    _announce()
    run()


if __name__ == "__main__":
    _main(*sys.argv[1:])
