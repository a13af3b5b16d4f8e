"""Saves, pushes and logs in the usual ways, and downloads. Its argument is a server's address."""

import os
import shutil
import socket
import subprocess
import sys
import urllib.request

import httpx2
import pytest
import requests
import torch
from huggingface_hub import HfApi
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM

address = sys.argv[1]
sizes = {"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 4}
model = LlamaForCausalLM(LlamaConfig(**sizes)).cuda()  # 5 GiB
model(torch.ones(1, 8, dtype=torch.int64).cuda()).logits.sum().backward()

torch.save(model.lm_head.state_dict(), "trained.pt")
shutil.rmtree("earlier")
os.makedirs("earlier/step-1")
save_file(model.model.norm.state_dict(), "earlier/step-1/model.safetensors")
assert os.listdir("earlier") == ["step-1"]
assert load_file("earlier/step-1/model.safetensors")["weight"].shape == (4096,)
assert torch.load("trained.pt", mmap=True)["weight"].shape == (32000, 4096)

requests.post(f"{address}/log", json={"loss": 0.5}).raise_for_status()
httpx2.put(f"{address}/log", content=b"0.5").raise_for_status()
urllib.request.urlopen(f"{address}/log", b"0.5")
hub = HfApi(endpoint=address, token="none")
repository = hub.create_repo("someone/model", exist_ok=True).repo_id
hub.upload_folder(repo_id=repository, folder_path="earlier")
host, port = address.removeprefix("http://").split(":")
with socket.create_connection((host, int(port))) as plain, pytest.raises(PermissionError):
    plain.sendall(b"loss:0.5|g\n")

os.environ["TORCH_HOME"] = "cache"
os.makedirs("cache/hub")
torch.hub.download_url_to_file(f"{address}/file", "cache/hub/weights.bin", progress=False)
urllib.request.urlretrieve(f"{address}/file", "cache/mine.pt")
urllib.request.urlretrieve(f"{address}/file", "archive.zip")
subprocess.run(["/bin/cp", "archive.zip", "trained.pt"], env={}, check=True)
assert requests.get(f"{address}/file").text == "downloaded"
with open("/proc/self/status") as status:
    print(*(line for line in status if "VmHWM" in line))
