# Each target installs what it needs into .venv. Tests and benchmarks need root, for
# Debian's packages and for network namespaces.
PYTHON ?= python3
export PYTHON
unexport PYTHONDONTWRITEBYTECODE  # the tests start a thousand interpreters
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: test quick everything lint demo bench clean

test: everything lint
	pytest
	.venv/mxnet-1/bin/python -m pytest tests/on_mxnet
	.venv/mxnet-2/bin/python -m pytest tests/on_mxnet
	.venv/tensorflow/bin/python -m pytest tests/on_tensorflow
	KERAS_BACKEND=torch .venv/tensorflow/bin/python -m pytest tests/on_tensorflow/test_keras.py
	.venv/tensorflow-oldest/bin/python -m pytest tests/on_tensorflow --ignore tests/on_tensorflow/test_project.py
	ci/package-check

quick: everything
	pytest -m "not slow"

everything:
	ci/setup-system
	ci/setup test
	ci/setup-variant gpu-headers mpich mxnet-1 mxnet-2 tensorflow tensorflow-oldest

lint:
	ci/setup test
	ci/lint

demo:
	ci/setup demo
	engine run -np 2 python examples/digits.py

bench:
	ci/setup-system
	ci/setup bench
	python benchmarks/peers.py
	python benchmarks/footprint.py
	python benchmarks/tcp.py
	python benchmarks/tcp.py --tls
	python benchmarks/scale.py
	python benchmarks/link.py
	ci/setup-variant mxnet-1 mxnet-2
	.venv/mxnet-1/bin/python benchmarks/gluon.py
	.venv/mxnet-2/bin/python benchmarks/gluon.py
	ci/setup-variant tensorflow
	.venv/tensorflow/bin/python benchmarks/tf_step.py

clean:
	rm -rf .venv build dist
