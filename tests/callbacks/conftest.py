import gc

import pytest


@pytest.fixture
def quick_collection():
    """Spare the collection that follows a failed allocation the objects of every library."""
    gc.freeze()
    yield
    gc.unfreeze()
