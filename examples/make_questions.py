"""Write questions.csv: made-up questions, such as "Fruit: apple or dog", and their answers."""

import csv
from itertools import permutations, product
from pathlib import Path

KINDS = {
    "Animal": "dog cat horse bear lion fox wolf cow sheep rabbit",
    "Fruit": "apple banana lemon grape peach cherry pear plum mango berry",
    "Color": "red blue green yellow purple pink brown black white gray",
    "Country": "France Spain Japan Brazil Kenya India Canada Egypt Peru Norway",
}

with Path("questions.csv").open("x", newline="", encoding="utf-8") as file:
    table = csv.writer(file)
    table.writerow(["question", "answer"])
    for kind, other in permutations(KINDS, 2):
        for answer, wrong in product(KINDS[kind].split(), KINDS[other].split()):
            table.writerow([f"{kind}: {' or '.join(sorted([answer, wrong]))}", answer])
