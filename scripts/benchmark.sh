# Sourced by the benchmark scripts: sweep() runs a sweep on the benchmark workload, on a GPU.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if [[ -z ${PYTHON:-} ]]; then
    "$root/scripts/setup"
    PYTHON=$root/.venv/bin/python
fi
require() {
    "$PYTHON" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec(sys.argv[1]))' "$1" ||
        { echo "This benchmark needs the package $1, which $PYTHON does not have." >&2 && exit 2; }
}
sweep() {
    PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} "$PYTHON" -m sweeper device=cuda data=benchmark \
        'adapter.targets=[q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj]' "$@"
}
