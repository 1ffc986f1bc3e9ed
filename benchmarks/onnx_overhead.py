"""An ONNX model through despina, beside onnxruntime called directly.

    python benchmarks/onnx_overhead.py

The model has the feed-forward layers of MiniLM, with random weights. One gRPC client sends
batches of 32 rows, one at a time. The two ways take turns, so that both meet the same load.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import tritonclient.grpc as grpc

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from servers import running_triton

BATCH, TOKENS, VOCABULARY, WIDTH, LAYERS = 32, 32, 1000, 384, 6
ROUNDS, RUNS = 6, 5


def write_model(path):
    random = np.random.default_rng(0)
    shapes, nodes = {"table": (VOCABULARY, WIDTH)}, ["x0 = Gather(table, ids)"]
    for n in range(LAYERS):
        shapes |= {f"up{n}": (WIDTH, 4 * WIDTH), f"down{n}": (4 * WIDTH, WIDTH)}
        nodes += [f"a{n} = MatMul(x{n}, up{n})", f"b{n} = Relu(a{n})"]
        nodes += [f"c{n} = MatMul(b{n}, down{n})", f"x{n + 1} = Add(x{n}, c{n})"]
    nodes.append(f"embedding = ReduceMean<axes = [1], keepdims = 0>(x{LAYERS})")
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> '
        f"embed (int64[N, T] ids) => (float[N, {WIDTH}] embedding) {{ {' '.join(nodes)} }}"
    )
    for name, shape in shapes.items():
        weight = random.normal(0, 0.02, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    path.parent.mkdir(parents=True)
    onnx.save(model, path)


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def measure(root):
    write_model(file := root / "embed/1/model.onnx")
    (root / "embed/config.pbtxt").write_text(f"max_batch_size: {BATCH}")
    ids = np.random.default_rng(1).integers(VOCABULARY, size=(BATCH, TOKENS))
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    with running_triton(root) as server, grpc.InferenceServerClient(server.grpc) as client:

        def served():
            given = grpc.InferInput("ids", ids.shape, "INT64").set_data_from_numpy(ids)
            return client.infer("embed", [given]).as_numpy("embedding")

        ways = {"direct": lambda: session.run(None, {"ids": ids})[0], "despina": served}
        np.testing.assert_allclose(*(run() for run in ways.values()), atol=1e-5)
        times = {name: [] for name in ways}
        for _ in range(ROUNDS):
            for name, run in ways.items():
                time.sleep(0.2)  # The other's threads stop spinning.
                times[name] += [seconds(run) for _ in range(RUNS)]
    return times


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        times = measure(Path(folder))
    for label, summary in ("Median", statistics.median), ("Best", min):
        direct, served = (1000 * summary(each) for each in times.values())
        print(f"{label}: direct {direct:.1f} ms, despina {served:.1f} ms, {served / direct:.2f}x")
    print(f"Load average {os.getloadavg()[0]:.1f}, on {os.cpu_count()} cores.")
