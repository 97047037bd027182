"""Videos in Qwen3-VL and Qwen3.5."""

import base64
import io

import pytest
import transformers

from support.engines import greedy
from support.video_oracle import MARK, check_video, clip
from support.vision_families import case_of

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module", params=["qwen3-vl", "qwen3.5-vision"])
def case(request):
    return case_of(request.param)


@pytest.fixture(scope="module")
def llm(case):
    with case.start(max_num_batched_tokens=23, block_size=16) as llm:
        yield llm


@pytest.mark.parametrize("indices", [[0, 12, 25, 37], [0, 7, 15, 22, 30]])
def test_chunked_and_on_a_prefix_hit(case, llm, indices):
    frames = clip(len(indices), 32, 24)
    check_video(case, llm, frames, indices, 25.0)
    assert check_video(case, llm, frames, indices, 25.0).num_cached_tokens


@pytest.mark.parametrize(
    ("frames", "size", "options"),
    [
        (50, (90, 50), {}),
        (75, (40, 70), {"fps": 3}),
        (3, (6, 9), {}),
        (9, (33, 20), {"num_frames": 5}),
    ],
)
def test_frames_are_chosen_and_resized_as_by_transformers(case, llm, frames, size, options):
    pytest.importorskip("torchvision")
    processor = case.oracle.processor
    processor.video_processor = transformers.Qwen3VLVideoProcessor.from_pretrained(case.model)
    video, metadata = clip(frames, *size), {"fps": 25.0, "total_num_frames": frames}
    data = {"video": (video, metadata | {"do_sample_frames": True})}
    prompt = {"prompt": f"watch:{MARK}", "multi_modal_data": data, "mm_processor_kwargs": options}
    (output,) = llm.generate(prompt, greedy(logprobs=2), use_tqdm=False)
    theirs = {"fps": None} | options if "num_frames" in options else options
    ids = case.oracle.show(prompt["prompt"], videos=[video], video_metadata=[metadata], **theirs)
    assert output.prompt_token_ids == ids
    case.oracle.check(output)


def test_a_request_may_not_ask_for_more_pixels_than_the_engine_allows(llm):
    size = {"shortest_edge": 2**40, "longest_edge": 2**40}
    prompt = {"prompt": MARK, "multi_modal_data": {"video": clip(2, 16, 16)}}
    with pytest.raises(ValueError, match="that the engine allows"):
        llm.generate(prompt | {"mm_processor_kwargs": {"size": size}})


def test_a_file_in_a_chat(case, llm):
    import av

    frames = clip(10, 32, 24)
    with av.open(file := io.BytesIO(), "w", "mov") as container:
        stream = container.add_stream("png", 4, width=32, height=24, pix_fmt="rgb24")  # Lossless.
        for frame in (*map(av.VideoFrame.from_ndarray, frames), None):
            container.mux(stream.encode(frame))
    url = "data:video/quicktime;base64," + base64.b64encode(file.getvalue()).decode()
    chat = [{"role": "user", "content": [{"type": "video_url", "video_url": {"url": url}}]}]
    (output,) = llm.chat(chat, greedy(logprobs=0))
    chosen = [0, 2, 4, 7, 9]  # Two a second.
    data = {"video": (frames[chosen], {"fps": 4, "frames_indices": chosen, "total_num_frames": 10})}
    prompt = {"prompt": output.prompt.removeprefix("<s>"), "multi_modal_data": data}
    (expected,) = llm.generate(prompt, greedy(logprobs=0), use_tqdm=False)
    assert output.prompt_token_ids == expected.prompt_token_ids
    found, wanted = (each.outputs[0].cumulative_logprob for each in (output, expected))
    assert found == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("options", [{"fps": 0}, {"fps": "2"}, {"num_frames": 0}, {"size": 3}])
def test_a_bad_option_is_refused_by_name(llm, options):
    prompt = {"prompt": MARK, "multi_modal_data": {"video": clip(2, 16, 16)}}
    with pytest.raises(ValueError, match=next(iter(options))):
        llm.generate(prompt | {"mm_processor_kwargs": options})
