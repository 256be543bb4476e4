"""Put the search spaces, the demos and a top-level kit in the wheel."""

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Bundle(BuildHookInterface):
    def initialize(self, version, build_data):
        if version == "standard":  # in an editable install, copies would hide the checkout's own files
            build_data["force_include"].update(
                {
                    "search_spaces": "autotune/search_spaces",
                    "targets": "autotune/targets",
                    "autotune/kit/autotune_kit": "autotune_kit",
                }
            )
