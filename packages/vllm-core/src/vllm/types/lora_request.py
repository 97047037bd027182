"""How a request names its adapter."""

from dataclasses import dataclass

from vllm import checks


@dataclass(unsafe_hash=True)
class LoRARequest:
    """An engine reads an adapter once for each id and path, unless `load_inplace` is set."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""  # A PEFT folder or a hub name.
    lora_local_path: str | None = None  # The older spelling.
    base_model_name: str | None = None
    load_inplace: bool = False  # Read its files again if they have changed.

    def __post_init__(self) -> None:
        checks.integer("lora_int_id", self.lora_int_id, 1)
        self.lora_path = self.lora_path or self.lora_local_path or ""
        if not self.lora_path:
            checks.refuse("lora_path", self.lora_path, "an adapter's folder or hub name")
