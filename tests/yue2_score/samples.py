HEADER = """X:1
T:
M:4/4
L:1/16
Q:1/4=96
V: Vocal clef=treble name="Vocal Melody" snm="Vocal"
V: Ins clef=treble name="Ins Melody" snm="Inst."
K:G
"""

SONG = (
    HEADER
    + """% intro
V: Vocal
z12"G"z4|"G"z16|
V: Ins
Z|d4^c4c'8|
% verse
V: Vocal
"Em"B6A2G8-|"C"G8-G2z2"D7"=F4-|"G7/B"=F12-=F2z2|
V: Ins
Z2|z8B,8|
% chorus
V: Vocal
M:3/4
K:Bb
"Eb"g8-g2f2|"F"c4[K:C]"G"^d4-^dz3|
V: Ins
M:3/4
K:Bb
Z|z4[K:C]z8|
V: Vocal
M:4/4
"C"z4z12|Z2|
V: Ins
M:4/4
c16|Z2|
"""
)


def native(vocal, ins=None):
    return f"{HEADER}V: Vocal\n{vocal}\nV: Ins\n{ins or 'Z|' * vocal.count('|')}\n"


def notes(voice):
    return [(float(note.onset), float(note.duration), note.pitch) for note in voice]
