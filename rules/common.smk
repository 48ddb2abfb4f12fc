from ckptflow.workflow import paths, resources as needs
from ckptflow.workflow.config import MODEL_NAME
from ckptflow.workflow.handlers import Handlers
from ckptflow.workflow.rule_functions import TIDIED, RuleFunctions

FUNCTIONS = RuleFunctions(workflow, config)
HANDLERS = Handlers(workflow, FUNCTIONS)
BUILD = paths.BuildPaths("{model}/{format}/{dtype}", "{source}", "{recipe}", "{build}", "{level}-{check}")
SOURCE, RESULT = BUILD.source_paths, BUILD.result
THREADS = needs.threads(workflow, FUNCTIONS.resolver.outdated)
ENVIRONMENT = "../envs/ckptflow.yaml"


wildcard_constraints:
    model=MODEL_NAME,
    format=r"[\w-]+",
    dtype=r"\w+",
    source=r"\w+",
    recipe=r"\w+",
    build=r"[\w-]+",
    level="full|tensors|none",
    check=r"[\w-]+",


onstart:
    HANDLERS.start()


onsuccess:
    HANDLERS.end(succeeded=True)


onerror:
    HANDLERS.end(succeeded=False)
