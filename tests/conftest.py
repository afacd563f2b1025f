import gc

# Importing torch and the rest makes a million objects, which Python's usual collections would walk again and again.
gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()
