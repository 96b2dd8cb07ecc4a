"""The few kinds of panel that both dashboards are made of."""

from string import ascii_uppercase

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, statetimeline, table, timeseries
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

DATASOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")
# Every selector holds this. Sums go by `instance`, the node, so that a new agent pod continues the line.
ON = 'job=~"$job", instance=~"$instance"'
VIEW = "${datasource:queryparam}&${job:queryparam}"
NODE_LINK = f"/d/portleak-node?{VIEW}&${{__url_time_range}}&var-instance=${{__value.raw}}"
COLOURED = model.DynamicConfigValue(id_val="custom.cellOptions", value={"type": "color-text"})


def board(title: str, uid: str, description: str, *, one_node: bool) -> dashboard.Dashboard:
    def variable(name: str, label: str, query: str) -> dashboard.QueryVariable:
        return (
            dashboard.QueryVariable(name)
            .label(label)
            .datasource(DATASOURCE)
            .query(query)
            .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
            .sort(model.VariableSort.NATURAL_ASC)
        )

    # The list of nodes comes from `up`, so that it includes those whose agent is down.
    nodes = variable("instance", "Node", 'label_values(up{job=~"$job"}, instance)')
    if not one_node:
        everything = model.VariableOption(selected=True, text="All", value="$__all")
        nodes.multi(True).include_all(True).all_value(".+").current(everything)
    # Not with all variables: the fleet would then show one node, and the node's would be asked for "All".
    name, other = ("All nodes", "fleet") if one_node else ("One node", "node")
    link = dashboard.DashboardLink(name).type(model.DashboardLinkType.LINK).url(f"/d/portleak-{other}?{VIEW}")
    return (
        dashboard.Dashboard(title)
        .uid(uid)
        .description(description)
        .tags(["portleak"])
        .time("now-6h", "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(link.keep_time(True))
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(variable("job", "Job", "label_values(portleak_build_info, job)"))
        .with_variable(nodes)
    )


def query(index: int, expr: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(DATASOURCE).ref_id(ascii_uppercase[index]).expr(expr)


def colours(base: str, from_one: str) -> dashboard.ThresholdsConfig:
    steps = [model.Threshold(value=None, color=base), model.Threshold(value=1, color=from_one)]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)


def words(meanings: dict[str, tuple[str, str]]) -> list[model.ValueMapping]:
    """Shows each of these values as a text in a colour."""
    results = {
        value: model.ValueMappingResult(text=text, color=colour, index=index)
        for index, (value, (text, colour)) in enumerate(meanings.items())
    }
    return [model.ValueMap(options=results)]


def count(title: str, description: str, expr: str, colour: str) -> stat.Panel:
    """A number that should be 0. With no data it is grey, never green."""
    unknown = model.SpecialValueMap(
        options=model.DashboardSpecialValueMapOptions(
            match=model.SpecialValueMatch.NULL, result=model.ValueMappingResult(text="No data", color="gray")
        )
    )
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .datasource(DATASOURCE)
        .with_target(query(0, expr).instant())
        .unit("none")
        .decimals(0)
        .thresholds(colours("green", colour))
        .mappings([unknown])
        .color_mode(options.BigValueColorMode.BACKGROUND)
        .graph_mode(options.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .height(4)
    )


def graph(title: str, description: str, unit: str, lines: dict[str, str]) -> timeseries.Panel:
    """`lines` maps a legend to its query."""
    legend = (
        common.VizLegendOptions()
        .show_legend(True)
        .display_mode(options.LegendDisplayMode.LIST)
        .placement(options.LegendPlacement.BOTTOM)
    )
    tooltip = common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI).sort(options.SortOrder.DESCENDING)
    panel = timeseries.Panel().title(title).description(description).datasource(DATASOURCE)
    for index, (name, expr) in enumerate(lines.items()):
        panel.with_target(query(index, expr).legend_format(name).range())
    return panel.unit(unit).min(0).fill_opacity(10).legend(legend).tooltip(tooltip).span(12).height(8)


def steps(title: str, description: str, lines: dict[str, str]) -> timeseries.Panel:
    """A graph of things that are counted."""
    panel = graph(title, description, "none", lines)
    return panel.decimals(0).axis_soft_max(1).line_interpolation(options.LineInterpolation.STEP_AFTER)


def timeline(title: str, description: str, legend: str, expr: str) -> statetimeline.Panel:
    return (
        statetimeline.Panel()
        .title(title)
        .description(description)
        .datasource(DATASOURCE)
        .with_target(query(0, expr).legend_format(legend).range())
        .unit("none")
        .mappings(words({"0": ("down", "red"), "1": ("up", "green"), "2": ("not on this kernel", "blue")}))
        .merge_values(True)
        .show_value(options.VisibilityMode.NEVER)
        .span(24)
        .height(10)
    )


def listing(
    title: str, description: str, expr: str, columns: dict[str, str], hidden: list[str], empty: str
) -> table.Panel:
    """A table with a row for each series. `columns` maps a field to its heading, in order."""
    layout = {
        "excludeByName": dict.fromkeys(["Time", *hidden], True),
        "indexByName": {name: index for index, name in enumerate(columns)},
        "renameByName": columns,
    }
    return (
        table.Panel()
        .title(title)
        .description(description)
        .datasource(DATASOURCE)
        .with_target(query(0, expr).instant().format(PromQueryFormat.TABLE))
        .with_transformation(step("organize", layout))
        .override_by_name("Node", [setting("links", [{"title": "Open this node", "url": NODE_LINK}])])
        .override_by_name("Type this", [setting("custom.minWidth", 480)])
        # Without this unit Grafana reads an id such as 29e015604305 as a number.
        .override_by_field_type("string", [setting("unit", "string"), setting("noValue", "-")])
        .unit("none")
        .no_value(empty)
        .span(24)
    )


def step(name: str, settings: object) -> model.DataTransformerConfig:
    return model.DataTransformerConfig(id_val=name, options=settings)


def setting(name: str, value: object) -> model.DynamicConfigValue:
    return model.DynamicConfigValue(id_val=name, value=value)
