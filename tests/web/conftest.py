import shutil
import threading
from contextlib import contextmanager

import pytest
import uvicorn
from browser import chromium
from triaged import first_day

import stoutflow
from stoutflow.run.review import Review
from stoutflow.web.app import application
from stoutflow.web.server import listening


@pytest.fixture(scope="session")
def scanned(tmp_path_factory):
    directory = tmp_path_factory.mktemp("triage")
    stoutflow.scan(first_day().write(directory / "logs"), state=directory / "state")
    return directory


@pytest.fixture
def state(scanned, tmp_path):
    return shutil.copytree(scanned / "state", tmp_path / "state")


@pytest.fixture
def serve():
    @contextmanager
    def run_server(state, origin=None):
        with listening(0, origin) as server:
            app = application(Review(state), server.access)
            instance = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="off"))
            thread = threading.Thread(target=instance.run, args=([server.listener],))
            address = f"http://127.0.0.1:{server.listener.getsockname()[1]}/{server.access.secret}/"
            thread.start()
            try:
                yield address
            finally:
                instance.should_exit = instance.force_exit = True
                thread.join()

    return run_server


@pytest.fixture
def url(serve, state):
    with serve(state) as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    with chromium() as instance:
        yield instance
