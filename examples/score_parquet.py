"""Scores a Parquet file batch by batch, with a scikit-learn pipeline that was exported to ONNX.

The model's inputs are named after the columns that it was trained on, so each batch goes in as it is.
With no arguments, the example makes its own model and file.

    python examples/score_parquet.py [MODEL.onnx ROWS.parquet SCORES.parquet]
"""

import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import tensorway as tw


def score(model_path, rows_path, scores_path):
    model = tw.Model(model_path, nulls="nan")
    first = model.outputs[0].name
    writer = None
    for batch in pq.ParquetFile(rows_path).iter_batches(batch_size=4096):
        scores = pa.table({first: model.run(batch, outputs=first)[0].ravel()})
        writer = writer or pq.ParquetWriter(scores_path, scores.schema)
        writer.write_table(scores)
    if writer:
        writer.close()


def make_samples(folder):
    """Returns what scikit-learn itself predicts."""
    import numpy as np
    import pandas as pd
    from skl2onnx import to_onnx
    from sklearn.compose import make_column_transformer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    random = np.random.default_rng(0)
    rows = pd.DataFrame(
        {
            "monthly fee": random.uniform(5, 50, 10_000).astype(np.float32),
            "plan": random.choice(["basic", "family", "student"], 10_000),
        }
    )
    leaves = (rows["monthly fee"] + 15 * (rows["plan"] == "student") > 35).astype(int)
    columns = make_column_transformer((StandardScaler(), [0]), (OneHotEncoder(), [1]))
    pipeline = make_pipeline(columns, LogisticRegression()).fit(rows, leaves)
    (folder / "model.onnx").write_bytes(to_onnx(pipeline, rows[:1]).SerializeToString())
    rows.assign(customer=range(len(rows))).to_parquet(folder / "rows.parquet")
    return pipeline.predict(rows)


def main():
    if sys.argv[1:]:
        return score(*sys.argv[1:])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        expected = make_samples(folder)
        score(folder / "model.onnx", folder / "rows.parquet", folder / "scores.parquet")
        found = tw.convert(pq.read_table(folder / "scores.parquet")[0], "numpy")
    print(f"{len(found):,} rows scored, of which {(found == expected).sum():,} as scikit-learn does")


if __name__ == "__main__":
    main()
