import gc


def pytest_collection_finish():
    # The imported libraries hold a million objects, which every full garbage collection would walk again.
    gc.freeze()
