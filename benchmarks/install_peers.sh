#!/usr/bin/env bash
# Installs ByzFL, Flower and p2pfl in .venv/peers, each apart and all sharing .venv's torch.
set -euo pipefail
cd "$(dirname "$0")/.."
ours=$(.venv/bin/python -c 'import site; print(site.getsitepackages()[0])')
peers=$PWD/.venv/peers

# p2pfl fails to import when transformers is on its path, so the peers see all packages but that.
mkdir -p "$peers/shared"
for package in "$ours"/*; do
  case $(basename "$package") in
    transformers* | peft* | *peerward* | pip*) ;;
    *) ln -sfn "$package" "$peers/shared/" ;;
  esac
done

install() {
  local name=$1
  shift
  [ -d "$peers/$name" ] || .venv/bin/python -m venv "$peers/$name"
  echo "$peers/shared" >"$("$peers/$name/bin/python" -c 'import site; print(site.getsitepackages()[0])')/shared.pth"
  "$peers/$name/bin/pip" install --quiet --quiet "$@"
}

.venv/bin/pip install --quiet --quiet --no-deps --upgrade --target "$peers/byzfl" \
  byzfl==0.0.11 seaborn pandas
install flower flwr==1.42.0
install p2pfl p2pfl==0.4.4 opendp lightning pyarrow==17.0.0 huggingface-hub==0.25.2
