from ckptflow.workflow import places, resources as needs
from ckptflow.workflow.config import MODEL_NAME
from ckptflow.workflow.handlers import Handlers
from ckptflow.workflow.run import Run

RUN = Run(workflow, config)
HANDLERS = Handlers(workflow, RUN.matrix)
MODEL = places.ModelPlaces("{model}")
RESULT = places.ResultPlaces("{model}/{format}/{dtype}")
ENVIRONMENT = "../envs/ckptflow.yaml"


wildcard_constraints:
    model=MODEL_NAME,
    format=r"[\w-]+",
    dtype=r"\w+",


onstart:
    HANDLERS.start()


onsuccess:
    HANDLERS.end(succeeded=True)


onerror:
    HANDLERS.end(succeeded=False)
