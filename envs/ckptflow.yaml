# For `--sdm conda`: what the stage scripts import, at the versions of constraints.txt.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - click==8.5.1
      - filelock==4.7.0
      - gguf==0.19.0
      - httpx2==2.18.4
      - huggingface_hub==2.9.0
      - isal==1.9.1
      - Jinja2==3.1.6
      - jsonschema==4.26.0
      - llvmlite==0.50.0
      - msgspec==0.23.0
      - numba==0.68.1
      - numpy==2.4.6
      - protobuf==7.37.1
      - PyYAML==6.0.5
      - safetensors==0.8.0
      - sentencepiece==0.2.3
      - tenacity==9.2.1
      - tiktoken==0.14.0
      - tokenizers==0.23.3
      - torch==2.13.0
      - tqdm==4.70.2
      - transformers==5.27.1
      - xxhash==4.1.0
