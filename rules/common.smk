from ckptflow.workflow import places, resources as needs
from ckptflow.workflow.config import MODEL_NAME
from ckptflow.workflow.run import Run

RUN = Run(workflow, config)
MODEL = places.ModelPlaces("{model}")
RESULT = places.ResultPlaces("{model}/{format}/{dtype}")
ENVIRONMENT = "../envs/ckptflow.yaml"


wildcard_constraints:
    model=MODEL_NAME,
    format=r"[\w-]+",
    dtype=r"\w+",


onstart:
    RUN.start()


onsuccess:
    RUN.end(succeeded=True)


onerror:
    RUN.end(succeeded=False)
