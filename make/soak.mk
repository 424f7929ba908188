# The leak tests at full length, and many more random programs.
.PHONY: soak
soak: $(VENV)
	FIRESTEEL_TEST_SOAK=1 $(PY) -m pytest -s tests/production/test_leaks.py
	FIRESTEEL_TEST_PROGRAMS=1000 $(PY) -m pytest tests/capture/test_random_programs.py
