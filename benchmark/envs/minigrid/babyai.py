"""A faster step for BabyAI levels."""

from minigrid.envs.babyai.core.roomgrid_level import RoomGridLevel
from minigrid.envs.babyai.core.verifier import Instr

from .roomgrid import FastRoomGrid


class FastRoomGridLevel(RoomGridLevel, FastRoomGrid):
    instrs: Instr
    last_scan_inputs: tuple[Instr, list] | None = None

    def update_objs_poss(self, instr: Instr | None = None) -> None:
        """Skip the scan for the mission's objects, which follows every drop action, if its inputs are unchanged."""
        if instr is None:  # otherwise this is a recursive call for a part of the mission
            scan_inputs = (self.instrs, self.grid.grid.copy())
            if scan_inputs == self.last_scan_inputs:
                return
            self.last_scan_inputs = scan_inputs
        super().update_objs_poss(instr)
