package org.apache.spark.spillbench

import com.fasterxml.jackson.databind.JsonNode
import org.apache.spark.spillbench.Json._
import org.apache.spark.sql.{Column, DataFrame, SparkSession}
import org.apache.spark.sql.functions._
import org.apache.spark.sql.types._

/** Reads input files (`datasource::FileDataset`), and casts each selected column as the native reader does. */
object Files {
  private val doubleToBits = udf((double: Double) => java.lang.Double.doubleToLongBits(double))

  def readTable(spark: SparkSession, files: JsonNode): DataFrame = {
    val columns = getElements(files.get("columns"))
    val storedFields = getElements(files.get("schema"))
    val csv = getOptional(files, "csv")
    val firstPartitionIndex = storedFields.size - files.get("partition_columns").asInt
    val readsPartitionColumns = columns.exists(_.hasNonNull("folder"))

    // An explicit schema avoids the inference job. Unread columns still count in Spark's size estimates.
    val fieldCount = if (readsPartitionColumns) storedFields.size else firstPartitionIndex
    val fields = storedFields.zipWithIndex.take(fieldCount).map { case (field, index) =>
      val isNamed = index >= firstPartitionIndex || csv.isEmpty && columns.exists(_.get("source").asInt == index)
      val dataType = DataType.fromDDL(field.get("data_type").asText)
      StructField(if (isNamed) field.get("name").asText else s"_unnamed_$index", dataType)
    }
    val reader = spark.read.schema(StructType(fields)).option("timeZone", "UTC")
    if (readsPartitionColumns) reader.option("basePath", toFileUri(files.get("root")))
    val paths = getElements(files.get("paths")).map(path => escapeGlob(toFileUri(path)))
    val rows = csv.fold(reader.parquet(paths: _*))(dialect => reader.options(buildCsvOptions(dialect)).csv(paths: _*))

    // Casts are SQL expressions, so they refer to columns by generated aliases.
    val selectedColumns = columns.zipWithIndex.map { case (column, index) =>
      Queries.quoteColumn(fields(column.get("source").asInt).name).as(s"c$index")
    }
    val castColumns = columns.zipWithIndex.map { case (column, index) =>
      this.castColumn(index, column.get("cast").asText, storedFields(column.get("source").asInt).get("stored"))
        .as(column.get("name").asText)
    }
    rows.select(selectedColumns: _*).select(castColumns: _*)
  }

  private def toFileUri(path: JsonNode): String = "file:" + path.asText

  private def escapeGlob(path: String): String = path.replaceAll("""[*?\[\]{}\\]""", """\\$0""")

  private def buildCsvOptions(dialect: JsonNode): Map[String, String] = Map(
    "header" -> dialect.get("header").asText,
    "sep" -> dialect.get("delimiter").asText.replace("\\", "\\\\"),
    "encoding" -> dialect.get("encoding").asText,
    "multiLine" -> dialect.get("multi_line").asText,
    "ignoreLeadingWhiteSpace" -> dialect.get("is_padded").asText,
    "ignoreTrailingWhiteSpace" -> dialect.get("is_padded").asText,
    dialect.get("escape").asText match {
      case "none" => "quote" -> ""
      case escape => "escape" -> escape
    })

  private def castColumn(index: Int, castKind: String, storedType: JsonNode): Column = {
    val name = s"c$index"
    (castKind, parseVariant(storedType)) match {
      case ("text" | "unchanged", _) => col(name)
      case ("bits", _) => doubleToBits(col(name).cast("double"))
      case ("whole_part", _) => expr(s"try_cast($name as long)")
      case ("parsed", _) => expr(s"try_cast(try_cast(translate($name, ',', '.') as decimal(38, 19)) as long)")
      case (_, ("date", _)) => unix_date(col(name)).cast("long")
      case (_, ("timestamp", _)) => unix_micros(col(name))
      case (_, ("decimal", decimalType)) => expr(s"cast($name * 1${"0" * decimalType.get("scale").asInt}BD as long)")
      case (_, ("unsigned_long", _)) =>
        expr(s"cast(if($name > ${Long.MaxValue}L, $name - 18446744073709551616BD, $name) as long)")
      case _ => col(name).cast("long")
    }
  }
}
