# Each target installs what it needs into .venv. As root, all but demo, quick and lint also install Debian's
# packages. For any other user, `make test` leaves out and names the tests that need a missing one.
PYTHON ?= python3
export PYTHON
unexport PYTHONDONTWRITEBYTECODE  # the tests start a thousand interpreters
export PATH := $(CURDIR)/.venv/bin:$(PATH)

PYTHONS := $(addprefix python-,3.10 3.11 3.12 3.13)
HOROVOD := ci/conda-env horovod python=3.9 horovod=0.28.1 'pytorch=2.1.*=cpu*' 'tensorflow=2.15.*=cpu*' 'numpy<2'
# The tests spend a third of their time waiting, so there is one worker more than there are cores.
WORKERS ?= $(shell echo $$(($$(nproc) < 8 ? $$(nproc) + 1 : 8)))
PARALLEL := --numprocesses $(WORKERS) --dist loadfile
# These have environments of their own. They run side by side, the longest first.
SUITES := $(addprefix suite-,jax tensorflow mxnet-1 gpu-check keras-on-torch ray spark)
EXTENDED_SUITES := $(addprefix suite-,sanitized tensorflow-oldest extended jax-extended keras-extended mxnet-2 gpu-benchmarks)
# The demo reduces PyTorch's tensors on one host's CPUs, which takes about half of the compiled modules.
NOT_FOR_DEMO := backends/(gloo|mpi|nccl|network)/|adapters/(mxnet|tensorflow)/|/xla/_(execution|handlers)|/_(simulation|tls)
COLLECTIVES := allreduce allgather broadcast alltoall reducescatter
RENO := --over-tcp --reno
SIDE_BY_SIDE := --keep-going --no-print-directory --output-sync
WHERE_PRESENT = python tests/support/requirements.py $@

.PHONY: $(SUITES) $(EXTENDED_SUITES) suite-main adapter-suites test test-all test-extended quick
.PHONY: environments everything sanitizers lint compat fuzz soak $(PYTHONS) pythons dist demo bench clean

test: export TESTS_LEFT_OUT := $(CURDIR)/build/left-out.txt
test: environments lint
	@rm -f "$$TESTS_LEFT_OUT"
	@$(MAKE) --keep-going --no-print-directory suite-main adapter-suites; status=$$?; \
		[ ! -s "$$TESTS_LEFT_OUT" ] || sed 's/^/Left out: /' "$$TESTS_LEFT_OUT"; exit $$status

test-all: test test-extended

test-extended: everything sanitizers
	ci/package-check $(MAKE) $(SIDE_BY_SIDE) --jobs=2 $(EXTENDED_SUITES)

quick:
	ci/setup test
	pytest $(PARALLEL) -m "not slow"

adapter-suites:
	$(MAKE) $(SIDE_BY_SIDE) --jobs=3 $(SUITES)

suite-main:
	pytest $(PARALLEL) -m "not extended"
suite-extended:
	pytest -m extended
suite-mxnet-1:
	.venv/mxnet-1/bin/python -m pytest -m "not extended" tests/on_mxnet
suite-mxnet-2:
	.venv/mxnet-2/bin/python -m pytest tests/on_mxnet
suite-tensorflow:
	.venv/tensorflow/bin/python -m pytest -m "not extended" tests/on_tensorflow
suite-jax:
	KERAS_BACKEND=jax .venv/jax/bin/python -m pytest -m "not extended" tests/on_jax tests/on_tensorflow/test_keras*.py
suite-jax-extended:
	.venv/jax/bin/python -m pytest -m extended tests/on_jax
	.venv/jax-oldest/bin/python -m pytest tests/on_jax --ignore tests/on_jax/test_project.py
suite-keras-on-torch:
	KERAS_BACKEND=torch .venv/tensorflow/bin/python -m pytest -m "not extended" tests/on_tensorflow/test_keras*.py
suite-keras-extended:
	.venv/tensorflow/bin/python -m pytest -m extended tests/on_tensorflow
	KERAS_BACKEND=torch .venv/tensorflow/bin/python -m pytest -m extended tests/on_tensorflow/test_keras*.py
	KERAS_BACKEND=jax .venv/jax/bin/python -m pytest -m extended tests/on_tensorflow/test_keras*.py
suite-tensorflow-oldest:
	.venv/tensorflow-oldest/bin/python -m pytest tests/on_tensorflow \
		$(addprefix --ignore tests/on_tensorflow/test_,project.py stalls.py keras_sharding.py keras_slow_links.py)
suite-sanitized:
	ci/sanitized-suites
suite-gpu-check:  # the main suite has run the other stages' tests on the double
	$(WHERE_PRESENT) hip tests/support/on-gpu-double ci/gpu-check doctor $(basename $(notdir $(wildcard tests/on_gpu/test_*.py)))
suite-gpu-benchmarks:
	tests/support/on-gpu-double ci/gpu-check benchmarks many-cores
suite-ray:  # Ray listens on every interface, so it gets none but loopback
	$(WHERE_PRESENT) namespaces,gloo tests/support/only-loopback .venv/ray/bin/python -m pytest tests/on_ray
suite-spark:  # and so does Spark
	$(WHERE_PRESENT) namespaces,gloo,java tests/support/only-loopback .venv/spark/bin/python -m pytest tests/on_spark

compat:
	ci/setup-system
	ci/setup test
	ci/setup-variant tensorflow tensorflow-oldest
	$(HOROVOD)
	pytest tests/compat

fuzz: sanitizers
	FUZZ_ROUNDS=100000 FUZZ_SEED=$$(date +%s) ci/sanitize address pytest tests/test_fuzz.py

soak:
	ci/setup-system
	ci/setup test
	PYTHONPATH=tests python tests/soak.py

sanitizers: everything
	ci/sanitize address
	ci/sanitize thread

environments:
	ci/setup-system
	ci/setup test
	ci/setup-variant cuda-torch gpu-headers jax mpich mxnet-1 ray spark tensorflow

everything: environments
	ci/setup-variant jax-oldest mxnet-2 tensorflow-oldest

lint:
	ci/setup test
	ci/lint

dist: everything
	rm -rf dist
	ci/dist dist
	ci/dist-check dist $(addsuffix /bin/python,.venv .venv/jax .venv/tensorflow .venv/mxnet-1)

# A wheel for each Python, tried with conda-forge's PyTorch: the oldest that we support, or a recent one.
pythons: $(PYTHONS)
python-3.10 python-3.11: TORCH := 'pytorch=2.1.*=cpu*' 'numpy<2'
python-3.10 python-3.11: LEFT_OUT := -k not(grad_scaler)  # it has none for the CPU
python-3.12 python-3.13: TORCH := 'pytorch=*=cpu_generic*'  # MKL's NumPy cannot load in the symbol check
$(PYTHONS): python-%:
	ci/setup-system
	ci/setup dist
	ci/conda-env $@ python=$* $(TORCH) scikit-learn tqdm pytest pytest-timeout psutil ml_dtypes
	ci/dist dist build/$@/bin/python
	TORCH_TESTS="$(addprefix tests/test_,arrays.py torch_collectives.py torch_optimizer.py torch_unusual_loops.py torch_changing_parameters.py) $(LEFT_OUT)" \
		ci/dist-check dist build/$@/bin/python

demo:
	ci/setup demo '$(NOT_FOR_DEMO)'
	engine run -np 2 python examples/digits.py

bench:  # every figure of docs/performance.md, but for those of `make soak`
	ci/setup-system
	ci/setup bench
	ci/setup-variant mpich intel-mpi jax mxnet-1 mxnet-2 tensorflow
	! command -v micromamba > /dev/null || $(HOROVOD)
	python benchmarks/peers.py --by-distance --samples 3 --passes 12
	python benchmarks/limits.py --by-distance --samples 5 --passes 10
	python benchmarks/limits.py --samples 10 --passes 4 --fresh allgather alltoall broadcast
	.venv/mpich/bin/python benchmarks/peers.py --samples 5
	.venv/intel-mpi/bin/python benchmarks/peers.py --samples 5
	python benchmarks/collectives.py --by-distance --samples 5 --passes 8
	python benchmarks/collectives.py --samples 5 --passes 4 --fresh "out of" allgather broadcast alltoall reducescatter
	for over in --over-tcp "$(RENO)" "$(RENO) --ranks 4" "$(RENO) --over-mpi" --over-mpi; do \
		python benchmarks/collectives.py --samples 5 --passes 4 $$over $(COLLECTIVES) || exit; done
	for ranks in 3 4 8; do python benchmarks/collectives.py --ranks $$ranks --samples 9 || exit; done
	for ranks in 2 3 4 8; do python benchmarks/collectives.py --ranks $$ranks --equal-work "4 B" || exit; done
	tests/support/only-loopback engine bench --plot build/bench.svg \
		$$(printf -- '--peer-python %s ' $$(ls -d .venv/*mpi*/bin/python build/horovod/bin/python 2> /dev/null))
	tests/support/only-loopback python benchmarks/launch.py
	python benchmarks/c10d.py --samples 9
	python benchmarks/sharding.py --samples 9
	for ranks in 2 4 8; do python benchmarks/sharding.py --memory --ranks $$ranks || exit; done
	python benchmarks/trainer.py
	python benchmarks/replicas.py
	python benchmarks/footprint.py
	python benchmarks/footprint.py --ranks 8
	python benchmarks/tcp.py --samples 5
	python benchmarks/tcp.py --samples 5 --tls
	python benchmarks/scale.py
	python benchmarks/traffic.py
	python benchmarks/link.py --mbit 2000
	for mbit in 1000 10000; do python benchmarks/int8.py --mbit $$mbit || exit; done
	python benchmarks/learning.py --plot build/learning.svg
	python benchmarks/detection.py
	python benchmarks/recovery.py
	.venv/mxnet-1/bin/python benchmarks/gluon.py --samples 5
	.venv/mxnet-2/bin/python benchmarks/gluon.py --samples 5
	.venv/tensorflow/bin/python benchmarks/tf_step.py --samples 9
	.venv/jax/bin/python benchmarks/jax_step.py --samples 9

clean:
	rm -rf .venv build dist
