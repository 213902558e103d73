"""Made-up hospitals' files, and the commands that set a study up on them."""

import random

from support import free_ports, write

NAMES = ("North", "South", "East", "West")


def patients(path, rows, seed):
    """A table as a spreadsheet saves it, with a diagnosis from 0 to 4."""
    rng, lines = random.Random(seed), ["Age;Pressure;Smoker;Diagnosis"]
    for _ in range(rows):
        age, pressure, smokes = rng.gauss(55, 10), rng.gauss(130, 15), rng.random() < 0.4
        risk = (age - 55) / 10 + (pressure - 130) / 15 + smokes + rng.gauss(0, 0.5)
        grade = rng.randint(1, 4) if risk > 0.4 else 0
        lines.append(f"{age:.0f};{pressure:.0f};{'yes' if smokes else 'no'};{grade}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines))
    return path


def make_card(cli, folder, name, *more):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    status, _, error = cli(
        "card", "--name", name, "--address", address, "--out", folder / name, *more
    )
    assert status == 0, error
    return folder / name / f"{name.lower()}.card"


def sign(cli, folder, cards, **settings):
    """Returns the command's status and all its output. The file also goes to every site."""
    file = write(folder / "organiser/settings.yaml", {"name": "test"} | settings)
    out = folder / "organiser/study.json"
    status, text, error = cli("study", file, *cards, "--out", out)
    for card in cards if status == 0 else ():
        (card.parent / "study.json").write_bytes(out.read_bytes())
    return status, text + error
