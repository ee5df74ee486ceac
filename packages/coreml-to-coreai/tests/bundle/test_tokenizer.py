"""The chat template that Apple's engine gets."""

import json
import re

import export_models as models
import pytest
from coreai_runs import exported
from transformers.utils.chat_template_utils import render_jinja_template

from coreml_run import open_package
from coreml_to_coreai.bundle.tokenizer import plain_template, tokenizer_files

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
SPACIOUS = """\
{{- bos_token }}
{#- a comment -#}

{% for m in messages %}
    {# another #}
    {%- if m.role == 'user' %}
"é" \\n {
        {{- m.content + '\\n' -}}
    }
    {%+ else +%}
{% raw %}{{ as it is }}{% endraw %}  {{ {'a': {'b': m.content}}.a.b }}
    {% endif %}
{% endfor %}
{% if tools is not none %}tools{% endif %}
"""
OF_PARTS = "{% for m in messages %}{% for p in m.content %}{{ p.text }};{% endfor %}{% endfor %}"


def render(template):
    return render_jinja_template([CHAT], chat_template=template, bos_token="<s>")[0][0]


@pytest.mark.parametrize("source", [SPACIOUS, SPACIOUS.replace("\n", "\r\n")])
def test_it_prints_the_same_and_leaves_nothing_to_trim(source):
    plain = plain_template(source)
    assert render(plain) == render(source) and "Hello" in render(plain)
    assert not re.search(r"\n|\{#|\{[{%][-+]|[-+][%}]\}|[%}]\}\s+\{[{%]", plain)


def test_tools_that_are_not_passed_are_none():
    import jinja2

    template = jinja2.Template(plain_template("{{ tools is none }}"))
    assert (template.render(), template.render(tools=[1])) == ("True", "False")


def test_the_config_has_the_only_templates_and_they_read_text(tmp_path):
    folder = models.save(models.make_model(num_hidden_layers=1), tmp_path / "m")
    (folder / "chat_template.jinja").write_text(OF_PARTS)
    bundle = exported(folder, tmp_path / "bundle")

    def template():
        files = tokenizer_files(open_package(bundle))
        assert not [name for name in files if "template" in name]
        return json.loads(files["tokenizer_config.json"])["chat_template"]

    assert render(template()) == "Hi;Hello;"
    (more := bundle / "tokenizer/additional_chat_templates").mkdir()
    (more / "tool_use.jinja").write_text("Tools: {{ messages[0].content }}")
    named = {each["name"]: render(each["template"]) for each in template()}
    assert named == {"default": "Hi;Hello;", "tool_use": "Tools: Hi"}
