"""pulumi-resource-consul: hands Pulumi's calls to HashiCorp's provider binary, as the Terraform bridge (3.135) does."""

import re

import terraform
from plugin import (
    Refusal,
    differences,
    method,
    pb,
    plain,
    program,
    property_path,
    serve,
    struct,
    type_token,
)
from terraform import TerraformProvider, checked, emptied, pack, tf, to_pulumi, to_terraform, unpack

# Terraform's protocol does not tell a schema's defaults. These are the provider's only non-empty ones that we meet.
_DEFAULTS = {"consul_service": {"checks": {"method": "GET", "deregisterCriticalServiceAfter": "30s"}}}
_ENGINES_SETTINGS = ("version", "pluginDownloadURL")


class Consul(TerraformProvider):
    sdk = "pulumi_consul"

    def __init__(self):
        self.stub, schema = terraform.launch(program("terraform-provider-consul"))
        self.settings = terraform.fields(schema.provider.block)
        self.blocks = {name: terraform.fields(item.block) for name, item in schema.resource_schemas.items()}

    def configure(self, config):
        request = tf.PrepareProviderConfig.Request(config=pack(to_terraform(self.settings, config)))
        prepared = checked(self.stub.PrepareProviderConfig(request)).prepared_config
        checked(self.stub.Configure(tf.Configure.Request(terraform_version="1.5.0", config=prepared)))

    @method
    def CheckConfig(self, request):
        unknown = set(terraform.unknown_inputs(self.settings, plain(request.news))) - set(_ENGINES_SETTINGS)
        reasons = [f"`consul:{name}` is not a valid configuration key for the consul provider" for name in unknown]
        return pb.CheckResponse(inputs=request.news, failures=[pb.CheckFailure(reason=each) for each in reasons])

    @method
    def Check(self, request):
        name, block = self._resource(request)
        inputs = plain(request.news)
        verdict = self.stub.ValidateResourceTypeConfig(
            tf.ValidateResourceTypeConfig.Request(type_name=name, config=pack(to_terraform(block, inputs)))
        )
        unknown = [f"Invalid or unknown key: {key}" for key in terraform.unknown_inputs(block, inputs)]
        return pb.CheckResponse(
            inputs=struct(terraform.with_defaults(block, inputs, _DEFAULTS.get(name, {}))),
            failures=[pb.CheckFailure(reason=reason) for reason in unknown + terraform.errors(verdict)],
        )

    @method
    def Diff(self, request):
        name, block = self._resource(request)
        prior, old, new = self._state(request, request.olds), plain(request.olds), plain(request.news)
        plan = self._plan(name, block, prior, to_terraform(block, new))
        planned = unpack(plan.planned_state)
        forcing = {path.steps[0].attribute_name for path in plan.requires_replace}
        detailed, changed, replaces = {}, [], []
        for field in block:
            key = field.pulumi_name
            only_an_output = field.computed and key not in new
            if only_an_output or emptied(planned[field.name]) == emptied(prior[field.name]):
                continue
            changed.append(key)
            replaces += [key] if field.name in forcing else []
            for path, kind in _changes(field, old.get(key), new.get(key)) or [((key,), "UPDATE")]:
                detailed[property_path(path)] = pb.PropertyDiff(kind=f"{kind}_REPLACE" if key in replaces else kind)
        return pb.DiffResponse(
            changes=pb.DiffResponse.DIFF_SOME if changed else pb.DiffResponse.DIFF_NONE,
            diffs=changed,
            replaces=replaces,
            # The bridge assumes that two resources cannot share a name that was given, rather than generated.
            deleteBeforeReplace=bool(replaces) and "name" in new,
            hasDetailedDiff=True,
            detailedDiff=detailed,
        )

    @method
    def Read(self, request):
        name, block = self._resource(request)
        prior = self._state(request, request.properties)
        read = self.stub.ReadResource(tf.ReadResource.Request(type_name=name, current_state=pack(prior)))
        state = unpack(checked(read).new_state)
        if state is None:
            return pb.ReadResponse()
        outputs = to_pulumi(block, state)
        inputs = terraform.refreshed_inputs(plain(request.inputs), outputs)
        return pb.ReadResponse(id=state["id"], properties=struct(outputs), inputs=struct(inputs))

    def _resource(self, request):
        token = type_token(request.urn)
        name = "consul" + re.sub("[A-Z]", lambda letter: f"_{letter[0].lower()}", token.rpartition(":")[2])
        if name not in self.blocks:
            raise Refusal(f"the Consul provider has no resource for {token}")
        return name, self.blocks[name]

    def _state(self, request, outputs):
        return to_terraform(self._resource(request)[1], plain(outputs)) | {"id": request.id}

    def _change(self, request, prior, inputs):
        name, block = self._resource(request)
        config = to_terraform(block, plain(inputs))
        plan = self._plan(name, block, prior, config)
        state = plan.planned_state
        if not request.preview:
            state = self._apply(name, prior, config, state, plan.planned_private)
        values = unpack(state)
        if values is None:
            raise Refusal(f"{name} was gone as soon as it was written")
        return values["id"], struct(to_pulumi(block, values))

    def _plan(self, name, block, prior, config):
        kept = {field.name: prior[field.name] for field in block if prior and field.computed}
        proposed = config | {key: value for key, value in kept.items() if config[key] is None}
        request = tf.PlanResourceChange.Request(
            type_name=name, prior_state=pack(prior), proposed_new_state=pack(proposed), config=pack(config)
        )
        return checked(self.stub.PlanResourceChange(request))


def _changes(field, old, new):
    """The bridge shows a changed element of a set as new: each of its fields, and nothing of the old element."""
    if not (field.is_set and isinstance(new, list) and new):
        return list(differences(old, new, (field.pulumi_name,)))
    elements = [emptied(element) for element in new]
    return [
        ((field.pulumi_name, index, name), "ADD")
        for index, element in enumerate(elements)
        if isinstance(element, dict) and element not in (emptied(old) or [])
        for name in element.keys() - {"__defaults"}
    ]


if __name__ == "__main__":
    serve(Consul())
