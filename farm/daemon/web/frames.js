// Pictures of envs. A card belongs to a lease, so it goes on when the lease's worker is replaced.

const cards = new Map(); // by lease

function look(worker) {
  if (!cards.has(worker.lease)) cards.set(worker.lease, new Card(worker));
  cards.get(worker.lease).open();
}

class Card {
  constructor({ lease, env, holder }) {
    this.lease = lease;
    this.envs = 1;
    this.figure = $("#frames").appendChild(copyOf("#frame"));
    this.image = $("img", this.figure);
    this.index = $(".index", this.figure);
    this.follow = $(".follow", this.figure);

    fill(this.figure, { ".env": env, ".holder": holder });
    const names = { ".screen": "Redraw", ".close": "Close", ".index": "Env of", ".follow": "Follow" };
    for (const [selector, name] of Object.entries(names)) {
      $(selector, this.figure).setAttribute("aria-label", `${name} ${env}, lease ${lease}`);
    }
    this.figure.setAttribute("aria-label", `${env}, lease ${lease}`);
    this.image.alt = `A frame of ${env}`;

    this.follow.onchange = $(".screen", this.figure).onclick = () => this.draw();
    this.index.oninput = () => this.drawAnother();
    $(".close", this.figure).onclick = () => this.close();
    this.figure.onkeydown = (event) => {
      if (event.key === "Escape") this.close();
    };
    this.explain("Drawing…");
  }

  // Two while a recycle moves its envs, and none between a crash and the next worker.
  get workers() {
    return latest.workers.filter((worker) => worker.lease === this.lease);
  }

  open() {
    this.figure.scrollIntoView({ block: "nearest" });
    this.figure.focus({ preventScroll: true });
    this.draw();
  }

  close() {
    cards.delete(this.lease);
    this.turn = null;
    URL.revokeObjectURL(this.image.src);
    this.figure.remove();
    ($(`#workers [data-lease="${this.lease}"] button:not([hidden])`) ?? $("#pool")).focus();
  }

  update() {
    const workers = this.workers;
    this.envs = Math.max(this.envs, ...workers.map((worker) => worker.envs));
    this.index.max = this.envs - 1;
    $(".which", this.figure).hidden = this.envs < 2;
    fill(this.figure, { ".name": workers.map((worker) => worker.name).join(" ") || "no worker" });
    const age = (performance.now() - this.drawnAt) / 1000;
    fill(this.figure, { ".when": this.image.hidden ? "" : `drawn ${duration(age)} ago` });
  }

  explain(reason, { keepPicture = false } = {}) {
    fill(this.figure, { ".why": reason });
    if (!keepPicture) this.image.hidden = true;
    this.update();
  }

  drawAnother() {
    this.explain("Drawing…");
    this.draw();
  }

  // Goes on until there is a picture or a lasting reason, or for as long as Follow is on. A later call takes over.
  async draw() {
    const turn = (this.turn = Symbol());
    if (!this.index.validity.valid) return this.explain(`Choose an env from 0 to ${this.envs - 1}.`);
    await this.request; // a worker draws one frame at a time
    while (this.turn === turn) {
      const start = performance.now();
      const { picture, age, reason, busy, retry } = await (this.request = this.fetch(this.index.valueAsNumber));
      if (this.turn !== turn) return;
      if (picture) {
        URL.revokeObjectURL(this.image.src);
        this.drawnAt = performance.now() - 1000 * age;
        Object.assign(this.image, { src: URL.createObjectURL(picture), hidden: false });
      }
      // A picture with its age says enough, and a note would cover it during each of a run of long calls.
      this.explain(busy && !this.image.hidden ? "" : reason ?? "", { keepPicture: Boolean(picture) || busy });
      // The dearer a frame is, the rarer.
      const seconds = retry ? 1 : Math.min(10, Math.max(1, (20 * (performance.now() - start)) / 1000));
      do await sleep(seconds);
      while (document.hidden);
      if (!retry && !this.follow.checked) return;
    }
  }

  async fetch(index) {
    let answer = { reason: "This lease has ended, or waits for a new worker.", retry: true };
    try {
      for (const { name, state } of this.workers) {
        if (state !== "held") continue;
        const response = await get(`frames/${name}/${index}`), busy = response.status === 503;
        if (response.ok) return { picture: await response.blob(), age: Number(response.headers.get("Age")) };
        // After a 404 the worker has died, and the next status will show that.
        if (response.status !== 404) answer = { reason: await response.text(), busy, retry: busy };
      }
    } catch {
      answer = { reason: "The farm does not answer.", retry: true };
    }
    return answer;
  }
}
