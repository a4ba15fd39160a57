"""Workers start while the driver imports its libraries, and only when there is work for them."""

import subprocess
import sys

SCRIPT = """
import sys
from layertap import pipelines
from layertap.pipelines.stages import model_pipeline

class PreloadedWorker(model_pipeline.ModelWorker):
    def load_model(self, placement):
        assert "layertap.pipelines.engine" in sys.modules, "the actor was not prestarted"
        return super().load_model(placement)

model_pipeline.ModelWorker = PreloadedWorker
try:
    print(pipelines.capture("rows.csv", text=sys.argv[2], model=sys.argv[1], store="store").status["captured"].item())
except pipelines.InputError:
    print("rejected")
print(*sorted({"ray", "transformers"} & set(sys.modules)))
"""


def test_only_a_run_with_work_starts_ray_and_its_actor_has_imported_the_engine(tiny_model, tmp_path):
    def run_capture(column):
        return subprocess.check_output([sys.executable, "-c", SCRIPT, tiny_model, column], cwd=tmp_path, text=True)

    (tmp_path / "rows.csv").write_text("text\nOne row.\n")
    assert run_capture("missing").split() == ["rejected"]
    assert not (tmp_path / "store").exists()
    assert run_capture("text").split() == ["1", "ray", "transformers"]
    assert run_capture("text").split() == ["1"]
