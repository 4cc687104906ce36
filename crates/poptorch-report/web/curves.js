// The page of a training run.

const lossText = (value) =>
  value === null ? "not finite" : Math.abs(value) >= 1e5 ? value.toExponential(2) : rounded(value, 4);

function curvesPage({ steps: pools, epochs: rows, epochCount, pooled }) {
  const steps = pools.filter((pool) => pool.every((value) => value !== null));
  const epochs = rows.map(([number, step, loss, validation, accuracy]) => ({
    number,
    step,
    loss,
    validation,
    accuracy,
  }));
  if (!steps.length) return { cards: [card("Weight updates", "0", "this run took no step")], sections: [] };
  const having = (key) => epochs.filter((epoch) => epoch[key] !== null);
  const curve = (key) => having(key).map((epoch) => [epoch.step, epoch[key]]);
  const [scored, graded, last] = [having("validation"), having("accuracy"), epochs.at(-1)];
  const best = scored.reduce((lowest, epoch) => (epoch.validation < lowest.validation ? epoch : lowest), scored[0]);
  const xTitle = "weight updates";

  const series = [
    {
      name: pooled > 1 ? `training: mean and range of ${whole(pooled)} updates` : "training: each update",
      points: steps.map((pool) => pool.slice(0, 4)),
      shade: "blue",
      band: "pale",
      thin: true,
    },
    { name: "training: mean of an epoch", points: curve("loss"), shade: "purple", dots: true },
    { name: "validation", points: curve("validation"), shade: "orange", dots: true },
  ].filter((it) => it.points.length);
  const describe = (at) => {
    const [step, loss] = steps[at];
    const epoch = epochs.findLast((it) => it.step <= step && it.validation !== null);
    const validation = epoch
      ? ` Validation loss after epoch ${whole(epoch.number)}: ${lossText(epoch.validation)}.`
      : "";
    return `Update ${whole(step)}: loss ${lossText(loss)}.${validation}`;
  };
  const losses = (isLog) => () =>
    chart({
      label: "Loss",
      series,
      xTitle,
      format: lossText,
      isLog,
      isTight: true,
      start: steps.length - 1,
      describe,
      height: 320,
    });
  const isPositive = series.every(({ points }) => points.every((point) => least(point.slice(1)) > 0));

  const lastOf = (label, points, shade, format, describe) =>
    chart({
      label,
      series: [{ points, shade, dots: true }],
      xTitle,
      format,
      start: points.length - 1,
      describe,
      height: 200,
    });
  const accuracyAt = (at) => `After epoch ${whole(graded[at].number)}: ${percent(graded[at].accuracy)}.`;
  const rateAt = (at) => `Update ${whole(steps[at][0])}: ${rounded(steps[at][4])}.`;
  const rates = steps.map((pool) => [pool[0], pool[4]]);
  const overfits = best && best !== last && last.validation > 1.05 * best.validation;
  return {
    cards: [
      card(
        "Weight updates",
        whole(pools.at(-1)[0]),
        last ? `in ${counted(last.number, "epoch")}` : "in the first epoch",
      ),
      card("Training loss", lossText(last ? last.loss : steps.at(-1)[1]), `from ${lossText(steps[0][1])} at the start`),
      best &&
        card(
          "Validation loss",
          lossText(last.validation),
          `lowest ${lossText(best.validation)}, after epoch ${whole(best.number)}`,
        ),
      graded.length > 0 && card("Validation accuracy", percent(graded.at(-1).accuracy), "after the last epoch"),
    ],
    hints: overfits
      ? [
          `The validation loss was lowest after epoch ${whole(best.number)}, and has risen since. Stop there (--epochs ${best.number}), or use more decay (--weight-decay).`,
        ]
      : [],
    sections: [
      section(
        "Loss",
        !best && note("No rows were held back; --validate adds a curve of their loss."),
        isPositive
          ? switcher([
              ["Linear", losses(false)],
              ["Logarithmic", losses(true)],
            ])
          : losses(false)(),
      ),
      graded.length > 0 &&
        section("Validation accuracy", lastOf("Validation accuracy", curve("accuracy"), "orange", percent, accuracyAt)),
      rates.some(([, rate]) => rate !== rates[0][1]) &&
        section("Learning rate", lastOf("Learning rate", rates, "green", rounded, rateAt)),
      last && epochsSection(epochs, epochCount),
    ],
  };
}

function epochsSection(epochs, count) {
  const column = (title, key, format) =>
    epochs.some((it) => it[key] !== null) && { title, value: (it) => it[key], format };
  const columns = [
    column("Epoch", "number", whole),
    column("Updates", "step", whole),
    column("Training loss", "loss", lossText),
    column("Validation loss", "validation", lossText),
    column("Validation accuracy", "accuracy", percent),
  ];
  return section(
    "Epochs",
    shortfall(epochs.length, count, "evenly spread"),
    table({ label: "epochs", columns: columns.filter(Boolean), rows: epochs }),
  );
}
