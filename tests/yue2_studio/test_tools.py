import json
import os
import re
from pathlib import Path

import anyio
import pytest
from mcp import Client, StdioServerParameters

from tests.support import ROOT, command_line
from tests.yue2_studio.serving import BROKEN, TUNE

MANUAL = (ROOT / "docs/agents.md").read_text("utf-8")


def exchange(server, script):
    async def talk():
        async with Client(server) as client:

            async def call(tool, **arguments):
                answer = await client.call_tool(tool, arguments)
                if answer.is_error:
                    return answer.content[0].text
                found = answer.structured_content
                return await call("wait", job=found["job"]) if "next" in found else found

            await script(client, call)

    anyio.run(talk)


def test_over_http_errors_tell_an_agent_how_to_mend_its_score(server):
    unscored = server.result(title="Mañana", style="by ear", cot="off")["song"]
    assert unscored.startswith("manana-")

    async def script(client, call):
        documented = set(re.findall(r"^\| `(\w+)` \| [A-Z]", MANUAL, re.M))
        assert {tool.name for tool in (await client.list_tools()).tools} == documented
        for tool in ("check", "render"):
            error = await call(tool, score=BROKEN, style="")
            assert "line 11, bar 2: Vocal has 14 units of 1/16, but 4/4 needs 16" in error
            assert f"That line is: {BROKEN.splitlines()[10]}" in error
        handle = (await call("check", score=TUNE))["score"]
        assert "Hm" in await call("edit", score=handle, edits={"chords": [{"bar": 1, "symbols": "Hm"}]})
        assert "no song" in await call("read", score="../outside")
        lyrics = (await call("write_lyrics", score=handle))["lyrics"]
        assert lyrics.splitlines()[1] in (await call("check", score=handle, lyrics=lyrics))["fit"]
        song = (await call("render", score=handle, style="by an agent"))["song"]
        assert [each["id"] for each in (await call("list_songs", search="agent"))["songs"]] == [song]
        assert (await call("read", score=song))["abc"] == TUNE
        assert "made without a score" in await call("measure", song=unscored)
        assert (await call("read", score=unscored))["style"] == "by ear"

    exchange(f"{server.address}/mcp", script)


@pytest.mark.slow
def test_over_stdio_an_agent_reharmonises_the_chorus_and_hears_that_the_melody_stayed(tmp_path):
    async def script(_, call):
        plan = await call("plan", style="pop", lyrics="[Verse]\n[Chorus]", key="C", bpm=125, seed=1)
        first = await call("render", style="pop", lyrics="[Verse]\n[Chorus]", score=plan["score"], seed=1)
        (chorus,) = [part for part in plan["sections"] if part["label"] == "chorus"]
        relatives = {"C": "Am", "Am": "C", "F": "Dm", "Dm": "F", "G": "Em", "Em": "G"}
        symbols = " | ".join(relatives[chord] for chord in chorus["chords"].split(" | "))
        chords = [{"bar": chorus["first_bar"], "symbols": symbols}]
        edited = await call("edit", score=plan["score"], edits={"chords": chords})
        second = await call("render", parent=first["song"], score=edited["score"], style="ballad")
        changes = (await call("compare", old=first["song"], new=second["song"]))["changes"]
        assert changes == edited["changes"]
        assert all("chorus" in line and "chords" in line for line in changes)
        old = (await call("measure", song=second["song"], score=plan["score"]))["agreement"]
        new = (await call("measure", song=second["song"]))["agreement"]
        assert old["melody"] >= 0.9
        assert new["chords"] >= old["chords"] + 0.25
        assert (await call("transcribe", recording=first["song"]))["summary"]["meter"] == plan["summary"]["meter"]

    entry = json.loads(re.search(r"```json\n(.*)", MANUAL)[1])["mcpServers"]["yue2"]
    words = [tmp_path if word == "/path/to/songs" else word for word in entry["args"]]
    command, *flags = command_line(Path(entry["command"]).name, *words, "--preset", "draft", "--no-int8")
    exchange(StdioServerParameters(command=command, args=flags, env=dict(os.environ)), script)
