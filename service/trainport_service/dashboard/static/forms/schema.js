// What the OpenAPI document says of a request's fields, so that forms keep no lists of their own.

import { get } from "../api.js";

export class Schema {
  #components;
  #alternatives;

  /** The schemas of the bodies that these collections are posted, such as `sweeps`. */
  static async ofBodies(collections, signal) {
    const { paths, components } = await get("../openapi.json", signal);
    const bodyOf = (name) => paths[`/v1/${name}`].post.requestBody.content["application/json"].schema;
    return Object.fromEntries(collections.map((name) => [name, new Schema(components.schemas, [bodyOf(name)])]));
  }

  constructor(components, nodes) {
    const expand = (node) => {
      const inner = node.$ref ? [components[node.$ref.split("/").at(-1)]] : (node.anyOf ?? node.oneOf ?? []);
      return [node, ...inner.flatMap(expand)];
    };
    this.#components = components;
    this.#alternatives = nodes.flatMap(expand);
  }

  /** The schema of a field, by its path. */
  at([name, ...rest]) {
    const owners = this.#alternatives.filter(({ properties = {} }) => Object.hasOwn(properties, name));
    const field = new Schema(this.#components, owners.map(({ properties }) => properties[name]));
    return rest.length ? field.at(rest) : field;
  }

  get exists() {
    return this.#alternatives.length > 0;
  }

  get choices() {
    return [...new Set(this.#alternatives.flatMap((node) => node.enum ?? node.const ?? []))];
  }

  get default() {
    return this.#alternatives[0]?.default ?? null;
  }

  /** The names that take an option. Its description opens with them, as in "`sgd`: the momentum." */
  get takenBy() {
    return this.#alternatives[0]?.description?.match(/^`\w+`(?:(?:, | and | or )`\w+`)*(?=[:,])/)?.[0].match(/(?<=`)\w+(?=`)/g);
  }
}
