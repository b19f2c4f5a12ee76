import js from "@eslint/js";
import { defineConfig } from "eslint/config";
import typescript from "typescript-eslint";

export default defineConfig(js.configs.recommended, typescript.configs.strictTypeChecked, {
  languageOptions: { parserOptions: { projectService: true } },
  rules: {
    "@typescript-eslint/restrict-template-expressions": ["error", { allowNumber: true }],
    // VS Code declares classes, such as TreeItem, for which it takes any object of that shape.
    "@typescript-eslint/no-unsafe-class-instance-assignment": "off",
  },
});
